"""What happens where Python wants the plain value of something that only run time knows."""
