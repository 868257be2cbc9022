"""What an adapter learns from: real text, a teacher, or a score."""
