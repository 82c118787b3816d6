//! What an optimizer remembers about one parameter. All zeros is the state before the first step.

use super::{Method, Shape};
use crate::{Error, Result};

/// Defines the owned state, its borrowed form and its sizes from one list of buffers.
macro_rules! state {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {
        /// One parameter's state. A buffer that the method does not use is empty.
        ///
        /// ```
        /// # use halfbyte::optim::{Avalanche, Shape, State};
        /// let state = State::new(Avalanche::default(), Shape::matrix(8, 32))?;
        /// assert_eq!((state.steps, state.codes.len(), state.rows.len()), (0, 128, 8));
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        #[derive(Debug, Clone, PartialEq)]
        #[non_exhaustive]
        pub struct State {
            /// The steps taken.
            pub steps: u64,
            $($(#[$doc])+ pub $name: Vec<$type>,)+
        }

        /// A [`State`] whose buffers belong to someone else.
        ///
        /// ```
        /// # use halfbyte::optim::StateMut;
        /// let (mut steps, mut momentum, mut variance) = (0, [0.0; 4], [0.0; 4]);
        /// let mut state = StateMut::new(&mut steps);
        /// (state.momentum, state.variance) = (&mut momentum, &mut variance);
        /// ```
        #[derive(Debug)]
        #[non_exhaustive]
        pub struct StateMut<'a> {
            /// The steps taken.
            pub steps: &'a mut u64,
            $($(#[$doc])+ pub $name: &'a mut [$type],)+
        }

        /// The length of each buffer of a [`State`].
        ///
        /// ```
        /// # use halfbyte::optim::{AdamW, Method, Shape, StateSizes};
        /// let sizes: StateSizes = Method::from(AdamW::default()).state_sizes(Shape::Vector(4))?;
        /// assert_eq!((sizes.momentum, sizes.codes), (4, 0));
        /// # Ok::<(), Box<dyn std::error::Error>>(())
        /// ```
        #[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
        #[non_exhaustive]
        pub struct StateSizes {
            $($(#[$doc])+ pub $name: usize,)+
        }

        impl State {
            /// The state before the first step.
            pub fn new(method: impl Into<Method>, shape: Shape) -> Result<Self> {
                let sizes = method.into().state_sizes(shape)?;
                let no_memory = |()| Error::Resource(format!("no memory for the state of {shape:?}"));
                Ok(Self { steps: 0, $($name: bytemuck::try_zeroed_vec(sizes.$name).map_err(no_memory)?,)+ })
            }

            /// Lends the state to an [`Update`](super::Update).
            pub fn as_mut(&mut self) -> StateMut<'_> {
                StateMut { steps: &mut self.steps, $($name: &mut self.$name,)+ }
            }

            /// The bytes that the buffers occupy.
            pub fn bytes(&self) -> usize {
                0 $(+ size_of_val(&*self.$name))+
            }
        }

        impl StateSizes {
            /// The bytes that the buffers occupy.
            pub fn bytes(&self) -> usize {
                0 $(+ self.$name * size_of::<$type>())+
            }
        }

        impl<'a> StateMut<'a> {
            /// A state whose buffers are all empty, for the caller to set.
            pub fn new(steps: &'a mut u64) -> Self {
                Self { steps, $($name: &mut [],)+ }
            }

            pub(super) fn check(&self, sizes: StateSizes) -> Result<()> {
                $(check_buffer(stringify!($name), self.$name.len(), sizes.$name)?;)+
                Ok(())
            }
        }
    };
}

state! {
    /// The momentum, where it is not rounded.
    momentum: f32,
    /// The momentum in whole blocks of codes. Four-bit ones are −7 to 7 plus 8, the even one in the
    /// low nibble; eight-bit ones are signed.
    codes: u8,
    /// What a code of 1 stands for, in each block.
    scales: f32,
    /// What rounding left of each value, in 32767ths of its block's scale.
    residual: i16,
    /// The moving average of each row's mean squared gradient.
    rows: f32,
    /// The same for each column. For Muon, the mean magnitude of each column that `codes` rounds.
    columns: f32,
    /// The moving average of each value's squared gradient.
    variance: f32,
    /// The left factor of the low-rank part of Muon's momentum, in signed codes.
    left_codes: u8,
    /// What a code of 1 stands for, in each of its rows.
    left_scales: f32,
    /// The right factor.
    right_codes: u8,
    /// What a code of 1 stands for, in each of its rows.
    right_scales: f32,
}

fn check_buffer(name: &str, len: usize, needed: usize) -> Result<()> {
    if len == needed {
        return Ok(());
    }
    Err(Error::Shape(format!(
        "the state's `{name}` has {len} values, but this shape and these settings need {needed}"
    )))
}
