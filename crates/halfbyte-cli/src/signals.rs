//! Signals end the process without leaving unfinished output, unless work has claimed Ctrl-C.
//! One that was ignored at the start stays ignored.

use crate::console::Console;
use crate::terminal;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

/// What shells report for a program that Ctrl-C stopped.
const INTERRUPTED: i32 = 130;

static ARE_HANDLED: AtomicBool = AtomicBool::new(false);
static IS_CLAIMED: AtomicBool = AtomicBool::new(false);

/// While this lives, the first Ctrl-C only asks its holder to stop.
pub(crate) struct CtrlC(());

impl CtrlC {
    pub(crate) fn claim() -> Self {
        IS_CLAIMED.store(true, Relaxed);
        Self(())
    }

    pub(crate) fn was_pressed(&self) -> bool {
        !IS_CLAIMED.load(Relaxed)
    }
}

impl Drop for CtrlC {
    fn drop(&mut self) {
        IS_CLAIMED.store(false, Relaxed);
    }
}

pub(crate) fn handle(console: &Arc<Console>) -> anyhow::Result<()> {
    if ARE_HANDLED.swap(true, Relaxed) {
        return Ok(());
    }
    #[cfg(unix)]
    {
        handle_others(Arc::clone(console))?;
        if is_ignored(libc::SIGINT) {
            return Ok(());
        }
    }
    let console = Arc::clone(console);
    Ok(ctrlc::set_handler(move || {
        if !IS_CLAIMED.swap(false, Relaxed) {
            stop(&console);
        }
    })?)
}

#[cfg(unix)]
fn handle_others(console: Arc<Console>) -> std::io::Result<()> {
    // Catching this turns a file size limit into a write error, which cleans up after itself.
    signal_hook::flag::register(libc::SIGXFSZ, Arc::default())?;
    let endings = [libc::SIGTERM, libc::SIGHUP].into_iter().filter(|&signal| !is_ignored(signal));
    let mut endings = signal_hook::iterator::Signals::new(endings)?;
    std::thread::Builder::new().spawn(move || endings.forever().next().map(|_| stop(&console)))?;
    Ok(())
}

/// `nohup` protects a job by having it ignore SIGHUP, as a script's `&` does with SIGINT.
#[cfg(unix)]
#[allow(unsafe_code, reason = "no safe call reads a signal's action without setting it")]
fn is_ignored(signal: libc::c_int) -> bool {
    // SAFETY: zeros are a valid `sigaction`, and without a new action the call only fills it in.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        libc::sigaction(signal, std::ptr::null(), &mut action);
        action.sa_sigaction == libc::SIG_IGN
    }
}

fn stop(console: &Console) -> ! {
    halfbyte_model::discard_unfinished();
    terminal::restore();
    console.error("interrupted");
    std::process::exit(INTERRUPTED)
}
