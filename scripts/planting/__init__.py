"""The parts of scripts/plant_causes.py: real servers, their clients, and the causes that are planted on them."""
