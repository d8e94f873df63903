"""The page: one file per tab, which only shows what the packages below it work out."""
