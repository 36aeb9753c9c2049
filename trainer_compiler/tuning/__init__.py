"""Times a package's kernel candidates on the present GPU, and keeps the figures for later builds."""
