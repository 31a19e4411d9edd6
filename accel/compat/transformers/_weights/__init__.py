"""Models whose linear layers and experts are kept in MXFP4 or MXFP8."""
