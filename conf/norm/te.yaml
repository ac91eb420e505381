cudnn: false
