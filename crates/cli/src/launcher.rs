//! Ends a job under mpirun when a rank has gone silent.

use crate::console;

pub fn give_up(cause: &str) -> ! {
    console::tell(format_args!("error: {cause}"));
    #[cfg(target_os = "linux")]
    end_mpirun();
    console::leave_at_once(1)
}

/// Open MPI's would wait a quarter of an hour for the silent machine to confirm its end, and takes no gentler signal.
#[cfg(target_os = "linux")]
fn end_mpirun() {
    const NAMES: [&str; 3] = ["mpirun", "mpiexec", "orterun"];
    // Time for it to pass the error on.
    std::thread::sleep(std::time::Duration::from_secs(1));
    let parent = std::os::unix::process::parent_id();
    let name = std::fs::read_to_string(format!("/proc/{parent}/comm")).unwrap_or_default();
    if NAMES.iter().any(|launcher| name.starts_with(launcher)) {
        // SAFETY: it takes no pointer.
        unsafe { libc::kill(parent as i32, libc::SIGKILL) };
    }
}
