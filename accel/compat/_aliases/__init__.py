"""What `import flash_attn` and `import xformers` give after `install`, beyond the public fronts."""
