"""The dashboard. `text` and `palette` also serve the printed reports, and do not import Textual."""
