"""The search for the choices that give the fastest model that is accurate enough."""
