"""Tables to figures. Nothing here computes a result or changes Matplotlib's global state."""
