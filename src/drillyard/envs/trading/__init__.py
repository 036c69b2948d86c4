"""Governed trading: trade one asset within the limits of a risk manager and a portfolio manager."""
