"""The API's description of itself: the OpenAPI document, and a page made from it."""
