"""Tables as people and spreadsheets save them, in any usual format."""
