"""From an image's file to its pixels in a row: paths -> processor -> decoding -> placing."""
