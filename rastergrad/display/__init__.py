"""What a person looks at while they work."""
