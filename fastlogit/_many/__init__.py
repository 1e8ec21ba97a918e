"""Jobs of many small fits. The compiled loop makes those that it can prove regular, and the general solver the rest."""
