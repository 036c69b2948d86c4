"""Procurement oversight: five suppliers bid, an auditor looks for cheats, and a buyer awards the contract."""
