"""From the ranks' traces to the page of `paddle-collective report`."""
