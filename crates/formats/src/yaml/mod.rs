//! YAML and JSON as a tree whose nodes know their lines, and the means to read one.

mod build;
mod field;
mod report;
mod scalar;
mod tree;

pub use field::Field;
pub use report::Report;
pub use scalar::{boolean, whole};
pub use tree::Node;
