"""A transferred prior as users hold it: its methods, its report and its saved form."""
