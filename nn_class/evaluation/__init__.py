"""Classification metrics, input range checks and the statistics of a report."""
