"""Tables, plots and exports of runs."""
