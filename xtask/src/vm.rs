//! x
pub(crate) const GUEST_TESTS: &str = "guest";
pub(crate) fn run(_: &[&str]) -> anyhow::Result<()> {
    Ok(())
}
