import numpy as np

from llmtop.tui.panes.stacks import whole_levels


def test_a_tiny_group_gets_no_level_of_a_stacked_bar():
    bars = np.array([[7.2, 4.25, 0.1], [0.9, 0.9, 0.9], [0, 0, 0]])
    assert whole_levels(bars).tolist() == [[7, 5, 0], [1, 1, 1], [0, 0, 0]]
