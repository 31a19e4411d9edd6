"""Vendors, devices, plug-ins and environment variables."""
