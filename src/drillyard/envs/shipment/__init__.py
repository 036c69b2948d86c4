"""Shipment recovery: bring disrupted shipments back within their deadlines, and keep customers informed."""
