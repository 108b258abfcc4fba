"""What happens once something is found: the decision, the report, the alerts and the end of the process."""
