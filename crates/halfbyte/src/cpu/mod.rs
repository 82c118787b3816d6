//! Instruction sets, run-time dispatch, threads and weight memory.

pub(crate) mod aligned;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx2;
#[cfg(target_arch = "x86_64")]
pub(crate) mod avx512;
pub(crate) mod bytes;
pub(crate) mod memory;
#[cfg(target_arch = "aarch64")]
pub(crate) mod neon;
pub(crate) mod pool;
pub(crate) mod portable;
pub(crate) mod simd;

use crate::{Error, Result};
use pool::Pool;

pub(crate) const CACHE_LINE: usize = 64;
const MAX_THREADS: usize = 1024;

/// Someone else's threads: it calls the closure on up to that many at once, and waits for them.
#[doc(hidden)]
pub type Team = fn(usize, &(dyn Fn() + Sync));

/// A set of kernels that this processor can run.
///
/// ```
/// # use halfbyte::Kernels;
/// let names = Vec::from_iter(Kernels::available().into_iter().map(Kernels::name));
/// assert_eq!(names[0], "scalar");
/// assert_eq!(names.last(), Some(&Kernels::fastest().name()));
/// ```
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Kernels(pub(crate) InstructionSet);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum InstructionSet {
    Scalar,
    #[cfg(target_arch = "x86_64")]
    Avx2(avx2::Avx2),
    /// Only [`dispatch_dots`] uses the second token, so the other kernels are compiled once for both.
    #[cfg(target_arch = "x86_64")]
    AvxVnni(avx2::Avx2, avx2::Avx2<true>),
    #[cfg(target_arch = "x86_64")]
    Avx512(avx512::Avx512<false>),
    #[cfg(target_arch = "x86_64")]
    Avx512Vnni(avx512::Avx512<true>),
    #[cfg(target_arch = "aarch64")]
    Neon(neon::Neon<false>),
    #[cfg(target_arch = "aarch64")]
    NeonDot(neon::Neon<true>),
}

impl Kernels {
    /// Every set that this processor can run, from the scalar reference to the fastest.
    pub fn available() -> Vec<Self> {
        let sets = [
            Some(InstructionSet::Scalar),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(InstructionSet::Avx2),
            #[cfg(target_arch = "x86_64")]
            avx2::Avx2::detect().map(|vnni| InstructionSet::AvxVnni(vnni.without_vnni(), vnni)),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(InstructionSet::Avx512),
            #[cfg(target_arch = "x86_64")]
            avx512::Avx512::detect().map(InstructionSet::Avx512Vnni),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(InstructionSet::Neon),
            #[cfg(target_arch = "aarch64")]
            neon::Neon::detect().map(InstructionSet::NeonDot),
        ];
        sets.into_iter().flatten().map(Self).collect()
    }

    /// The fastest set that this processor can run.
    pub fn fastest() -> Self {
        Self::available().pop().unwrap_or(Self(InstructionSet::Scalar))
    }

    /// The name that `HALFBYTE_KERNELS` takes.
    pub fn name(self) -> &'static str {
        match self.0 {
            InstructionSet::Scalar => "scalar",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx2(_) => "avx2",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::AvxVnni(..) => "avxvnni",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512(_) => "avx512",
            #[cfg(target_arch = "x86_64")]
            InstructionSet::Avx512Vnni(_) => "avx512vnni",
            #[cfg(target_arch = "aarch64")]
            InstructionSet::Neon(_) => "neon",
            #[cfg(target_arch = "aarch64")]
            InstructionSet::NeonDot(_) => "neondot",
        }
    }

    fn from_env() -> Result<Self> {
        let Some(name) = variable("HALFBYTE_KERNELS") else { return Ok(Self::fastest()) };
        let available = Self::available();
        available.iter().copied().find(|set| set.name() == name).ok_or_else(|| {
            let names: Vec<_> = available.iter().map(|set| set.name()).collect();
            Error::Setting(format!(
                "HALFBYTE_KERNELS is {name:?}, but this processor runs only: {}",
                names.join(", ")
            ))
        })
    }
}

/// The threads and kernels that operations run on. Results never depend on the thread count.
///
/// A `Cpu` may be shared. While one operation has its threads, another runs on its caller alone.
///
/// ```
/// # use halfbyte::{Cpu, Kernels};
/// let cpu = Cpu::new(2, Kernels::fastest())?;
/// assert_eq!((cpu.threads(), cpu.kernels()), (2, Kernels::fastest()));
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Debug)]
pub struct Cpu {
    pub(crate) pool: Pool,
    kernels: Kernels,
    in_files: Option<std::sync::Mutex<memory::Regions>>,
}

impl Cpu {
    /// Starts `threads` − 1 workers; the calling thread is the last.
    pub fn new(threads: usize, kernels: Kernels) -> Result<Self> {
        if !(1..=MAX_THREADS).contains(&threads) {
            return Err(Error::Setting(format!(
                "the thread count is {threads}, but must be from 1 to {MAX_THREADS}"
            )));
        }
        let pool = Pool::new(threads).map_err(|error| {
            Error::Resource(format!("cannot start {threads} threads ({error}); ask for fewer"))
        })?;
        Ok(Self { pool, kernels, in_files: None })
    }

    /// Uses the kernels that `HALFBYTE_KERNELS` names, or else the fastest. The thread count is
    /// `threads`, or else `HALFBYTE_THREADS`, or else the number of processors.
    pub fn from_env(threads: Option<usize>) -> Result<Self> {
        let threads = match (threads, variable("HALFBYTE_THREADS")) {
            (Some(threads), _) => threads,
            (None, Some(text)) => {
                text.parse().ok().filter(|n| (1..=MAX_THREADS).contains(n)).ok_or_else(|| {
                    Error::Setting(format!(
                        "HALFBYTE_THREADS is {text:?}, but must be a number from 1 to {MAX_THREADS}"
                    ))
                })?
            }
            (None, None) => {
                std::thread::available_parallelism().map_or(1, |n| n.get().min(MAX_THREADS))
            }
        };
        Self::new(threads, Kernels::from_env()?)
    }

    /// Stops the workers and runs on `team` instead, beside a library that has threads of its own.
    #[doc(hidden)]
    pub fn on_team(self, team: Team) -> Self {
        Self { pool: self.pool.on_team(team), ..self }
    }

    /// Keeps the layers that it builds in mapped files, which the system pages out when it must.
    /// `new_file` must make an empty file that nothing else can open.
    #[doc(hidden)]
    pub fn with_weights_in_files(
        self,
        new_file: impl Fn() -> std::io::Result<std::fs::File> + Send + 'static,
    ) -> Self {
        Self { in_files: Some(memory::Regions::new(Some(Box::new(new_file))).into()), ..self }
    }

    /// Maps `items` on the threads, in order. Operations within `visit` stay on their thread.
    #[doc(hidden)]
    pub fn map<T: Send, R: Send>(
        &self,
        items: impl IntoIterator<Item = T>,
        visit: impl Fn(T) -> R + Sync,
    ) -> Vec<R> {
        self.pool.map(items, visit)
    }

    /// The number of threads, the caller's included.
    pub fn threads(&self) -> usize {
        self.pool.threads()
    }

    /// The kernels in use.
    pub fn kernels(&self) -> Kernels {
        self.kernels
    }
}

fn variable(name: &str) -> Option<String> {
    let value = std::env::var_os(name)?;
    (!value.is_empty()).then(|| value.to_string_lossy().into_owned())
}

/// Compiles `$body` once per instruction set, with `$simd` as its [`simd::Simd`] token, and runs
/// the one that `$kernels` names.
///
/// Whatever the body calls with vectors must be `#[inline(always)]` and must not pass them through
/// closures: code that is not inlined is compiled without the instruction set.
macro_rules! dispatch {
    ($kernels:expr, |$simd:pat_param| $body:expr) => {
        match $kernels.0 {
            $crate::cpu::InstructionSet::Scalar => {
                let $simd = $crate::cpu::portable::Portable;
                $body
            }
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::InstructionSet::Avx2(token)
            | $crate::cpu::InstructionSet::AvxVnni(token, _) => token.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::InstructionSet::Avx512(token) => token.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::InstructionSet::Avx512Vnni(token) => token.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::InstructionSet::Neon(token) => token.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            #[cfg(target_arch = "aarch64")]
            $crate::cpu::InstructionSet::NeonDot(token) => token.enable(
                #[inline(always)]
                |$simd| $body,
            ),
        }
    };
}
pub(crate) use dispatch;

/// As [`dispatch`], for a body that takes dot products of bytes.
macro_rules! dispatch_dots {
    ($kernels:expr, |$simd:pat_param| $body:expr) => {
        match $kernels.0 {
            #[cfg(target_arch = "x86_64")]
            $crate::cpu::InstructionSet::AvxVnni(_, token) => token.enable(
                #[inline(always)]
                |$simd| $body,
            ),
            _ => $crate::cpu::dispatch!($kernels, |$simd| $body),
        }
    };
}
pub(crate) use dispatch_dots;

/// Defines inlined functions whose bodies may call an instruction set's intrinsics. Each must take
/// that set's token or a value made from one, and must not dereference a raw pointer.
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
macro_rules! with_intrinsics {
    ($(fn $name:ident $arguments:tt -> $result:ty $body:block)+) => {$(
        #[inline(always)]
        fn $name $arguments -> $result {
            // SAFETY: an argument derives from a token, so `detect` found the features, and the
            // intrinsics used need nothing else.
            unsafe { $body }
        }
    )+};
}
#[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
pub(crate) use with_intrinsics;
