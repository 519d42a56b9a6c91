"""What both back ends need of AWS."""
