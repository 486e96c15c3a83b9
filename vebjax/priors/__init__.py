"""Prior families: named parameters, and the law that they describe."""
