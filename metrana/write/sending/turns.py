from metrana.write.sending.flusher import quick_turns as quick_turns
