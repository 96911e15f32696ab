"""What every compiler in the course shares, whoever wrote its passes."""
