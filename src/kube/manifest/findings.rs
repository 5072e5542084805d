//! What stands in the way of a pod. It is collected, so that one run names all of it.

#[derive(Default)]
pub struct Findings {
    pub errors: Vec<String>,
    pub warnings: Vec<String>,
}
