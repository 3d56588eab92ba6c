# The experiment of Kim and Lee (2016), plus the user's own mean rating of the movie.
# DePaulMovie is downloaded on first use.
datasets:
  - builtin: depaul-movie
    split: {by: kfold, folds: 10}
levels: C3                      # time, location and companion
methods: [uncontextual, slope_one, item_splitting, compensation, user_item_mean]
strategies: rating
