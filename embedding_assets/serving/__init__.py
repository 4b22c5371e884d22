"""Model servers, one for each device, and the client through which shards are sent to them."""
