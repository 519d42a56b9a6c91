"""The Job that both back ends give, and what is read from its log."""
