"""MXFP4 weights by a few bf16 rows on NVIDIA, in Gluon, which says which thread decodes what."""
