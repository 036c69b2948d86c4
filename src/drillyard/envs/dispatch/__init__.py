"""Delivery dispatch: send couriers to orders through a shift."""
