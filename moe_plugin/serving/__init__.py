"""What every engine adapter needs: loading, checkpoint dialects and the takeover of a whole model."""
