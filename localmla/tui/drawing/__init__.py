"""From messages and figures to lines on the screen, with no widget involved."""
