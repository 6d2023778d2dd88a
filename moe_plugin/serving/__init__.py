"""What every engine adapter needs: settings, the loader, placement, swapping and telemetry. It imports no engine."""
