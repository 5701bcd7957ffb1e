"""What leaves the machine: model cards, uploads to the Hub, and what trackers are sent."""
