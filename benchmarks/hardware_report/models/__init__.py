"""The models of the report: their sizes, how they are built, what they are asked, and how stock runs them."""
