"""Steps whose gradient is not finite: counting them, undoing them and finding their cause."""
