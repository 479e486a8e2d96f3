from metrana.model.clock import StoreClock as StoreClock
