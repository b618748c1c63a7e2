"""What a principal may call, and what may come back."""
