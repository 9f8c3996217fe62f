"""`kvops-generate`: from a JSONL file of prompts or chats to a JSONL file of completions."""
