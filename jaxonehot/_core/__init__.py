"""What every other part needs: ids, dtypes, sharding, trees and derivative wrappers."""
