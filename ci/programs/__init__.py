"""Public packages, unedited, on accel. The lane `programs` runs these tests in its environment."""
