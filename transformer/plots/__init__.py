"""Pictures from arrays. Text in them is never read as markup."""
