"""`gs.verify`: do the modes agree on this function, and if not, which op is at fault?"""
