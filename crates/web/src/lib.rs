//! What people and other programs see of a server over HTTP.
//!
//! The [`api`] and the [`dashboard`] read jobs from the store, and reach the engine only through its
//! `Handle`. The [`webhook`] posts the engine's events.

pub mod api;
pub mod dashboard;
pub mod webhook;
