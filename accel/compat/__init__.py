"""Fronts with the interfaces of other libraries. Each lowers its calls to the public functions."""
